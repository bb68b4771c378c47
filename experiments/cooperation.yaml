# Twenty agents with 25 rows each: on their own, with all rows pooled, and by one round of fusion.
model: LinearRegression
model.l2: 1e-3
data: SyntheticLinear
data.agents: 20
data.rows: 25
data.noise_variance: 0.25
optimizer.lr: 0.01
steps: 1500
runs: 50
sweep:
  cooperation: [Alone, Centralized, LeastSquaresFusion]
plot: {metrics: [risk]}
