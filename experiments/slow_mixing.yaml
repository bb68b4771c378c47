# The age chain mixes only algebraically, and the more slowly the smaller its exponent.
model: LinearRegression
data: SyntheticLinear
data.features: 1
data.rows: 4
data.noise_variance: 1
sampler: AgeChain
optimizer: MirrorDescent
optimizer.radius: 2
optimizer.schedule: inverse_sqrt
runs: 50
points: 1
metrics: [excess_risk]
sweep:
  sampler.exponent: [1.25, 1.5, 2]
  steps: [1e3, 1e4, 1e5, 1e6]
plot: {x: steps, slope: -0.167}
