# LMS at several step sizes, against its exact curve and its bound.
model: LinearRegression
model.bias: false
data: SyntheticLinear
data.truth: [1, -1, 0.5]
data.covariance: [1, 2, 3]
data.noise_variance: 0.1
steps: 2000
runs: 1000
sweep:
  optimizer.lr: [0.003, 0.01, 0.03]
plot: {metrics: [msd], y: db, theory: all}
