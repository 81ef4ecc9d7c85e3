//! Solves the transportation problem: how to meet every demand from limited supplies at the least
//! total cost.
//!
//! The planner uses the solver to share CPUs or GPUs out among all of a step's tasks at once, so
//! that an early task does not take what a later task needs more. Each demand is met along shortest
//! augmenting paths, which move earlier demands to other supplies where that lowers the total cost.

pub type Cost = i128;

/// Meets `demands` from `supplies`, whose sum must be large enough. `cost(demand, supply)` is the
/// cost of one unit. Among equally cheap supplies, the first is used.
///
/// Returns, for each demand, the index of each supply that it draws on and the amount drawn, in the
/// order of the supplies.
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
        for &(demand, amount) in takers {
            shares[demand].push((supply, amount));
        }
    }
    shares
}

/// The state of the transportation solver: which demands draw on which supplies so far.
struct Network<F> {
    /// For each supply in the transportation problem, the amount that is not yet assigned to any
    /// demand.
    left: Vec<usize>,
    /// For each supply in the transportation problem, the index of each demand that draws on that
    /// supply, and the amount drawn.
    takers: Vec<Vec<(usize, usize)>>,
    /// A surcharge on each exhausted supply in the transportation problem. With the surcharges
    /// added to the costs, every demand draws only on its cheapest supplies, so Dijkstra's search
    /// meets no negative edge.
    prices: Vec<Cost>,
    /// The number of demands (the consumers) in the transportation problem.
    demands: usize,
    cost: F,
}

/// The cheapest known path to one supply of the transportation problem, in Dijkstra's search. In
/// the path's last move, the demand `taker` starts to draw on this supply, and gives up as much of
/// the supply `from`.
#[derive(Clone, Copy)]
struct Route {
    length: Cost,
    taker: usize,
    from: Option<usize>,
    /// Whether Dijkstra's search has proved that no cheaper path to this supply exists.
    settled: bool,
}

impl<F: Fn(usize, usize) -> Cost> Network<F> {
    /// Meets up to `wanted` units of one `demand` of the transportation problem along the cheapest
    /// path to a supply, and returns how many units it met.
    fn augment(&mut self, demand: usize, wanted: usize) -> usize {
        let (routes, end) = self.shortest_routes(demand);
        for (price, route) in self.prices.iter_mut().zip(&routes) {
            if route.settled {
                *price += routes[end].length - route.length;
            }
        }
        let path: Vec<usize> =
            std::iter::successors(Some(end), |&supply| routes[supply].from).collect();
        let mut amount = wanted.min(self.left[end]);
        for &to in &path {
            if let Some(from) = routes[to].from {
                amount = amount.min(*self.drawn(from, routes[to].taker));
            }
        }
        for to in path {
            let Route { taker, from, .. } = routes[to];
            *self.drawn(to, taker) += amount;
            if let Some(from) = from {
                *self.drawn(from, taker) -= amount;
                self.takers[from].retain(|&(_, amount)| amount > 0);
            }
        }
        self.left[end] -= amount;
        amount
    }

    /// Runs Dijkstra's search from `demand` until it reaches a supply that is not exhausted.
    /// Returns the route to every supply, and the index of the supply that was reached.
    fn shortest_routes(&self, demand: usize) -> (Vec<Route>, usize) {
        let mut routes = Vec::with_capacity(self.left.len());
        for supply in 0..self.left.len() {
            let length = self.cost_with_price(demand, supply);
            routes.push(Route { length, taker: demand, from: None, settled: false });
        }
        let mut seen = vec![false; self.demands];
        seen[demand] = true;
        loop {
            let nearest = (0..routes.len())
                .filter(|&supply| !routes[supply].settled)
                .min_by_key(|&supply| (routes[supply].length, self.left[supply] == 0))
                .expect("the supplies are enough for the demands");
            if self.left[nearest] > 0 {
                return (routes, nearest);
            }
            routes[nearest].settled = true;
            for &(taker, _) in &self.takers[nearest] {
                if seen[taker] {
                    continue;
                }
                seen[taker] = true;
                let base = routes[nearest].length - self.cost_with_price(taker, nearest);
                for (supply, route) in routes.iter_mut().enumerate() {
                    if route.settled {
                        continue;
                    }
                    let length = base + self.cost_with_price(taker, supply);
                    if length < route.length {
                        *route = Route { length, taker, from: Some(nearest), settled: false };
                    }
                }
            }
        }
    }

    fn cost_with_price(&self, demand: usize, supply: usize) -> Cost {
        (self.cost)(demand, supply) + self.prices[supply]
    }

    /// Returns the amount that `demand` draws on `supply` in the transportation problem, adding an
    /// entry of 0 if there is none.
    fn drawn(&mut self, supply: usize, demand: usize) -> &mut usize {
        let takers = &mut self.takers[supply];
        let index = takers.iter().position(|&(taker, _)| taker == demand).unwrap_or(takers.len());
        if index == takers.len() {
            takers.push((demand, 0));
        }
        &mut takers[index].1
    }
}
