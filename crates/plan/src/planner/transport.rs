//! The transportation problem: meets every demand from limited supplies at the least total cost.
//!
//! This is what makes placement a decision for the whole step. Each demand is met along shortest
//! augmenting paths, which move earlier demands aside where that costs less in sum.

pub type Cost = i128;

/// For each demand, the supplies that meet it and how much each gives, in their order. Among
/// equally cheap supplies the first is used. The supplies must be enough.
pub fn solve(
    demands: &[usize],
    supplies: &[usize],
    cost: impl Fn(usize, usize) -> Cost,
) -> Vec<Vec<(usize, usize)>> {
    let mut network = Network {
        left: supplies.to_vec(),
        takers: vec![Vec::new(); supplies.len()],
        prices: vec![0; supplies.len()],
        demands: demands.len(),
        cost,
    };
    for (demand, &amount) in demands.iter().enumerate() {
        let mut unmet = amount;
        while unmet > 0 {
            unmet -= network.augment(demand, unmet);
        }
    }
    let mut shares = vec![Vec::new(); demands.len()];
    for (supply, takers) in network.takers.iter().enumerate() {
        takers.iter().for_each(|&(demand, amount)| shares[demand].push((supply, amount)));
    }
    shares
}

struct Network<F> {
    left: Vec<usize>,
    /// For each supply, the demands that draw on it and how much.
    takers: Vec<Vec<(usize, usize)>>,
    /// A surcharge on each exhausted supply, at which all its takers still like it best.
    prices: Vec<Cost>,
    demands: usize,
    cost: F,
}

/// The cheapest known way to a supply: `taker` moves onto it, leaving the supply `from`.
#[derive(Clone, Copy)]
struct Way {
    length: Cost,
    taker: usize,
    from: Option<usize>,
    settled: bool,
}

impl<F: Fn(usize, usize) -> Cost> Network<F> {
    /// Meets up to `wanted` of `demand`, and returns how much.
    fn augment(&mut self, demand: usize, wanted: usize) -> usize {
        let (ways, end) = self.shortest_ways(demand);
        for (price, way) in self.prices.iter_mut().zip(&ways).filter(|(_, way)| way.settled) {
            *price += ways[end].length - way.length;
        }
        let path = || std::iter::successors(Some(end), |&supply| ways[supply].from);
        let movable = path().filter_map(|to| Some(*self.drawn(ways[to].from?, ways[to].taker)));
        let amount = movable.fold(wanted, usize::min).min(self.left[end]);
        for to in path() {
            let Way { taker, from, .. } = ways[to];
            *self.drawn(to, taker) += amount;
            if let Some(from) = from {
                *self.drawn(from, taker) -= amount;
                self.takers[from].retain(|&(_, amount)| amount > 0);
            }
        }
        self.left[end] -= amount;
        amount
    }

    /// Dijkstra's search from `demand`, up to the first supply that has something left.
    fn shortest_ways(&self, demand: usize) -> (Vec<Way>, usize) {
        let priced = |taker, supply: usize| (self.cost)(taker, supply) + self.prices[supply];
        let direct = |supply| Way {
            length: priced(demand, supply),
            taker: demand,
            from: None,
            settled: false,
        };
        let mut ways: Vec<Way> = (0..self.left.len()).map(direct).collect();
        let mut seen = vec![false; self.demands];
        seen[demand] = true;
        loop {
            let open = (0..ways.len()).filter(|&supply| !ways[supply].settled);
            let nearest = open.min_by_key(|&supply| (ways[supply].length, self.left[supply] == 0));
            let nearest = nearest.expect("the supplies are enough");
            if self.left[nearest] > 0 {
                return (ways, nearest);
            }
            ways[nearest].settled = true;
            for &(taker, _) in &self.takers[nearest] {
                if std::mem::replace(&mut seen[taker], true) {
                    continue;
                }
                let base = ways[nearest].length - priced(taker, nearest);
                for (supply, way) in ways.iter_mut().enumerate().filter(|(_, way)| !way.settled) {
                    let length = base + priced(taker, supply);
                    if length < way.length {
                        *way = Way { length, taker, from: Some(nearest), settled: false };
                    }
                }
            }
        }
    }

    fn drawn(&mut self, supply: usize, demand: usize) -> &mut usize {
        let takers = &mut self.takers[supply];
        let place = takers.iter().position(|&(taker, _)| taker == demand).unwrap_or_else(|| {
            takers.push((demand, 0));
            takers.len() - 1
        });
        &mut takers[place].1
    }
}
