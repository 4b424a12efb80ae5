//! Finds the equilibrium of bidders who take turns to call [`policy::bidding::respond`].

use policy::bidding::{SiteMarket, approach, respond};

/// A bidder counts as near the equilibrium once other bids would raise its yield by less than this fraction.
const NEGLIGIBLE_GAIN: f64 = 1e-3;
/// The game is over once each bidder wants to move less than this fraction of its spending.
const NEGLIGIBLE_CHANGE: f64 = 1e-5;
const MAX_ROUNDS: u32 = 2_000;

/// One user, who spreads a fixed rate of spending over the servers.
pub struct Bidder {
    /// The credits that it spends in a second.
    pub rate: f64,
    /// What each server is worth to it.
    pub worths: Vec<f64>,
    /// What it bids for each server.
    pub bids: Vec<f64>,
}

impl Bidder {
    pub fn new(rate: f64, worths: Vec<f64>) -> Self {
        Self { rate, bids: vec![0.0; worths.len()], worths }
    }
}

/// Returns how many rounds it took to come near the equilibrium, or `MAX_ROUNDS` if that never happened.
pub fn play_to_equilibrium(bidders: &mut [Bidder]) -> u32 {
    let mut near = None;
    for round in 1..=MAX_ROUNDS {
        let mut is_still = true;
        for at in 0..bidders.len() {
            let bids = respond(bidders[at].rate, &markets(bidders, at));
            let moved: f64 = bids.iter().zip(&bidders[at].bids).map(|(new, old)| (new - old).abs()).sum();
            is_still &= moved <= NEGLIGIBLE_CHANGE * bidders[at].rate;
            bidders[at].bids = approach(round, &bidders[at].bids, &bids);
        }
        let is_content = |at: usize| {
            let (Bidder { rate, bids, .. }, markets) = (&bidders[at], markets(bidders, at));
            yields(&markets, &respond(*rate, &markets)) <= yields(&markets, bids) * (1.0 + NEGLIGIBLE_GAIN)
        };
        if near.is_none() && (0..bidders.len()).all(is_content) {
            near = Some(round);
        }
        if is_still {
            break;
        }
    }
    near.unwrap_or(MAX_ROUNDS)
}

fn markets(bidders: &[Bidder], own: usize) -> Vec<SiteMarket> {
    let market = |(server, &worth): (usize, &f64)| {
        let others = bidders.iter().enumerate().filter(|&(at, _)| at != own);
        SiteMarket { worth, others: others.map(|(_, other)| other.bids[server]).sum() }
    };
    bidders[own].worths.iter().enumerate().map(market).collect()
}

fn yields(markets: &[SiteMarket], bids: &[f64]) -> f64 {
    markets.iter().zip(bids).map(|(market, &bid)| market.yields(bid)).sum()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// The other bids are drawn at random, so this does not rest on `respond` being right.
    #[test]
    fn at_the_equilibrium_no_bidder_gains_by_changing_its_bids_alone() {
        for seed in 0..400 {
            let mut rng = Rng::with_seed(seed);
            let (servers, scale) = (rng.usize(1..=48), 10f64.powi(rng.i32(-5..=-1)));
            let spread: f64 = if seed % 2 == 0 { 3.0 } else { 100.0 };
            let bidder = |_| {
                let worths = (0..servers).map(|_| 96.0 + 288.0 * rng.f64()).collect();
                Bidder::new(scale * 50.0 * spread.powf(rng.f64()), worths)
            };
            let mut bidders: Vec<_> = (0..2 + seed % 5).map(bidder).collect();
            assert!(play_to_equilibrium(&mut bidders) < MAX_ROUNDS, "seed {seed}");
            for (at, Bidder { rate, bids, .. }) in bidders.iter().enumerate() {
                assert!((bids.iter().sum::<f64>() / rate - 1.0).abs() < 1e-9, "seed {seed}");
                let markets = markets(&bidders, at);
                for _ in 0..50 {
                    let mut changed = bids.clone();
                    for _ in 0..rng.u32(1..=3) {
                        let from = rng.usize(..servers);
                        let part = changed[from] * 0.5f64.powi(rng.i32(0..10));
                        changed[from] -= part;
                        changed[rng.usize(..servers)] += part;
                    }
                    let gain = yields(&markets, &changed) / yields(&markets, bids) - 1.0;
                    assert!(gain < NEGLIGIBLE_CHANGE / 10.0, "seed {seed}: bidder {at} gains {gain}");
                }
            }
        }
    }
}
