//! How a job splits what it may spend between sites, each of which shares its cores in proportion to the bids there.

/// Credits a second that stand against every bid, and that a job without a budget counts as bidding.
pub const RESERVE_PRICE: f64 = 1e-4;

/// One site, as a bidder sees it.
#[derive(Clone, Copy, Debug)]
pub struct Market {
    /// What having all of it would be worth.
    pub worth: f64,
    /// The others' bids there.
    pub others: f64,
}

impl Market {
    /// What a bid gets.
    pub fn yields(self, bid: f64) -> f64 {
        self.worth * bid / (bid + self.price())
    }

    fn price(self) -> f64 {
        self.others + RESERVE_PRICE
    }
}

/// The bids, adding up to `rate`, that yield the most in all. Bidders that take turns at this reach an equilibrium.
pub fn respond(rate: f64, markets: &[Market]) -> Vec<f64> {
    let mut chosen: Vec<_> = (0..markets.len()).filter(|&at| markets[at].worth > 0.0).collect();
    let bargain = |at: usize| markets[at].worth / markets[at].price();
    chosen.sort_by(|&a, &b| bargain(b).total_cmp(&bargain(a)));
    let root = |at: usize| (markets[at].worth * markets[at].price()).sqrt();
    let mut bids = vec![0.0; markets.len()];
    // The Lagrange solution, less the worst bargains while their bids would be negative.
    while let Some(&worst) = chosen.last() {
        let (prices, roots) = chosen
            .iter()
            .fold((0.0, 0.0), |(prices, roots), &at| (prices + markets[at].price(), roots + root(at)));
        let bid = |at: usize| root(at) * (rate + prices) / roots - markets[at].price();
        if bid(worst) >= 0.0 {
            chosen.iter().for_each(|&at| bids[at] = bid(at).max(0.0));
            break;
        }
        chosen.pop();
    }
    bids
}
