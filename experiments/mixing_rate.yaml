# The error against the number of steps, with both bounds, on streams that mix geometrically.
model: LinearSVM
data: BreastCancer
optimizer: MirrorDescent
optimizer.radius: 1
optimizer.schedule: inverse_sqrt
optimizer.mixing_time: known
sampler: Sticky
runs: 20
points: 1
metrics: [excess_risk]
sweep:
  sampler.mixing_time: [1, 10, 100]
  steps: [1e3, 1e4, 1e5, 1e6]
plot: {x: steps, slope: -0.5}
