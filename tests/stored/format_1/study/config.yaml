optimizer: GradientDescent
cooperation: Centralized
model: LinearRegression
data: SyntheticLinear
data.features: 2
steps: 20
runs: 2
points: 2
sweep:
  optimizer.lr:
  - 0.1
  - 50.0
