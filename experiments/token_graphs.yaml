# A token on three kinds of graph, whose agents hold rows of one class each.
model: LinearSVM
data: BreastCancer
optimizer: MirrorDescent
optimizer.radius: 1
optimizer.schedule: inverse_sqrt
optimizer.mixing_time: known
data.partition: sorted
cooperation: TokenWalk
steps: 1e6
runs: 8
points: 1
metrics: [excess_risk]
sweep:
  cooperation.graph: [ring, grid, expander]
  data.agents: [9, 36, 144]
plot: {x: spectral_gap, slope: -0.5, theory: none}
