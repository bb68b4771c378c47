# Regret after T steps, with a step size that shrinks as 1/√T and with one that does not.
model: LinearRegression
model.bias: false
data: SyntheticLinear
data.truth: [1, -1, 0.5]
data.covariance: [1, 2, 3]
data.noise_variance: 1
runs: 100
metrics: [regret]
sweep:
  rule:
    lr ∝ 1/√T: {optimizer.lr: null}  # The default step size.
    lr = 0.02: {optimizer.lr: 0.02}
  steps: [1e3, 1e4, 1e5, 1e6]
plot: {x: steps, slope: 0.5, theory: predictions}
