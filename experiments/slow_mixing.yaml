# The same on the age chain, which mixes only algebraically, the more slowly the smaller its exponent.
model: LinearSVM
data: BreastCancer
optimizer: MirrorDescent
optimizer.radius: 1
optimizer.schedule: inverse_sqrt
optimizer.mixing_time: 1
sampler: AgeChain
runs: 20
points: 1
metrics: [excess_risk]
sweep:
  sampler.exponent: [1.5, 2, 3]
  steps: [1e3, 1e4, 1e5, 1e6]
plot: {x: steps, slope: -0.25}
