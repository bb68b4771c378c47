# LMS whose samples arrive with probability p, against its exact curve.
model: LinearRegression
model.bias: false
data: SyntheticLinear
data.truth: [1, -1, 0.5]
data.covariance: [1, 2, 3]
data.noise_variance: 0.1
sampler: Bernoulli
optimizer.lr: 0.005
steps: 1500
runs: 1000
sweep:
  sampler.p: [1, 0.5, 0.25, 0.125]
plot: {metrics: [msd], y: db, theory: predictions}
