# Diffusion LMS by 36 agents whose true models differ, on graphs that mix ever faster.
model: LinearRegression
model.bias: false
data: SyntheticLinear
data.features: 5
data.agents: 36
data.heterogeneity: 0.3
optimizer.lr: 0.01
cooperation: Diffusion
steps: 800
runs: 40
metrics: [msd]
sweep:
  cooperation.graph: [ring, grid, expander, exponential, complete]
