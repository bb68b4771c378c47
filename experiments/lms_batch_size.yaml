# LMS on batches of several sizes, against its exact curve.
model: LinearRegression
model.bias: false
data: SyntheticLinear
data.truth: [1, -1, 0.5]
data.covariance: [1, 2, 3]
data.noise_variance: 0.1
optimizer.lr: 0.02
steps: 500
runs: 1000
sweep:
  sampler.batch_size: [1, 4, 16, 64]
plot: {metrics: [msd], y: db, theory: predictions}
