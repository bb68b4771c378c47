# Entropic steps of a token on a ring, at several multiples of the step that the bound suggests.
model: LinearSVM
model.bias: false
data: SyntheticSigns
data.agents: 50
sampler: FullBatch
optimizer: MirrorDescent
optimizer.mirror: entropic
optimizer.domain: l1_ball
optimizer.radius: 5
optimizer.schedule: constant
optimizer.mixing_time: known
cooperation: TokenWalk
cooperation.graph: double_ring
cooperation.walk: metropolis
steps: 1e4
runs: 6
points: 20
metrics: [excess_risk]
sweep:
  optimizer.gain: [0.1, 1, 10, 100]
plot: {theory: none}
