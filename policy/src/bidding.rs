//! How a job splits what it may spend between sites, each of which shares its cores in proportion to the bids there.

/// The credits a second that compete with every bid. A job without a budget counts as bidding this much.
pub const RESERVE_PRICE: f64 = 1e-6;
/// For this many rounds, a bidder moves all the way to its best bids.
const FULL_STEP_ROUNDS: f64 = 8.0;

/// One site, as a bidder sees it.
#[derive(Clone, Copy, Debug)]
pub struct SiteMarket {
    /// What having the whole site would be worth to the bidder.
    pub worth: f64,
    /// The sum of the other jobs' bids at the site.
    pub others: f64,
}

impl SiteMarket {
    /// The worth of the share that this bid would get.
    pub fn yields(self, bid: f64) -> f64 {
        if bid > 0.0 { self.worth / (1.0 + self.price() / bid) } else { 0.0 }
    }

    fn price(self) -> f64 {
        self.others.max(0.0) + RESERVE_PRICE
    }
}

/// Splits `rate` into the bids that yield the most in all. To reach an equilibrium, bidders take turns at
/// [`approach`]. A market that is worth nothing gets no bid, even if there is no other.
pub fn respond(rate: f64, markets: &[SiteMarket]) -> Vec<f64> {
    // The Lagrange solution is `root * (level - threshold)`, with one level for all. Raising that level until the rate is
    // spent subtracts no large prices from each other, so a small rate is not lost in rounding.
    let most = markets.iter().map(|market| market.worth).fold(0.0, f64::max);
    let terms = |(at, market): (usize, &SiteMarket)| {
        let (worth, price) = ((market.worth / most).sqrt(), market.price().sqrt());
        (market.worth > 0.0 && worth > 0.0).then(|| (at, worth * price, price / worth))
    };
    let mut bargains: Vec<_> = markets.iter().enumerate().filter_map(terms).collect();
    bargains.sort_by(|(.., a), (.., b)| a.total_cmp(b));
    let mut left = rate.max(0.0);
    let mut roots = 0.0;
    let mut level = 0.0;
    let mut chosen = 0;
    for &(_, root, threshold) in &bargains {
        let cost = roots * (threshold - level);
        if cost >= left {
            break;
        }
        left -= cost;
        roots += root;
        level = threshold;
        chosen += 1;
    }
    let mut bids = vec![0.0; markets.len()];
    for &(at, root, threshold) in &bargains[..chosen] {
        bids[at] = (root * (level - threshold) + left * (root / roots)).min(rate);
    }
    bids
}

/// Moves a bidder's `old` bids towards the `best` ones, in this `round`, which counts from 1. Later rounds move
/// less of the way, or a rich bidder and a poor one would chase each other between sites for ever.
pub fn approach(round: u32, old: &[f64], best: &[f64]) -> Vec<f64> {
    let step = (FULL_STEP_ROUNDS / f64::from(round)).min(1.0);
    old.iter().zip(best).map(|(old, best)| old * (1.0 - step) + best * step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bids_are_the_lagrange_solution_without_the_poor_bargains() {
        let markets = [(4.0, 1.0), (1.0, 100.0), (1.0, 1.0)]
            .map(|(worth, price)| SiteMarket { worth, others: price - RESERVE_PRICE });
        let bids = respond(4.0, &markets);
        assert!(bids.iter().zip([3.0, 0.0, 1.0]).all(|(bid, due)| (bid - due).abs() < 1e-9), "{bids:?}");
    }

    #[test]
    fn any_finite_input_gives_finite_bids_that_add_up_to_the_rate() {
        let numbers = [
            f64::MIN,
            -1.0,
            -RESERVE_PRICE,
            -0.0,
            0.0,
            5e-324,
            1e-300,
            1e-9,
            1.0,
            7.0,
            1e12,
            1e300,
            f64::MAX,
        ];
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut number = || numbers[rng.usize(..numbers.len())];
            let markets: Vec<_> =
                (0..seed % 6).map(|_| SiteMarket { worth: number(), others: number() }).collect();
            let rate = number();
            let bids = respond(rate, &markets);
            for (market, &bid) in markets.iter().zip(&bids) {
                assert!(bid.is_finite() && bid >= 0.0 && (market.worth > 0.0 || bid == 0.0), "seed {seed}");
                assert!(market.yields(bid).is_finite() && market.yields(rate).is_finite(), "seed {seed}");
            }
            if rate <= 0.0 {
                assert!(bids.iter().all(|&bid| bid == 0.0), "seed {seed}");
            } else if rate.is_normal() && markets.iter().any(|market| market.worth > 0.0) {
                let spent: f64 = bids.iter().map(|bid| bid / rate).sum();
                assert!((spent - 1.0).abs() < 1e-9, "seed {seed}: {bids:?} of {rate}");
            }
        }
    }
}
