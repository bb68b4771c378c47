# Local steps and small cohorts, on agents whose own optima lie near each other or far apart.
model: LinearRegression
model.bias: false
data: SyntheticLinear
data.features: 5
data.agents: 20
data.rows: 10
sampler.batch_size: 4
optimizer.lr: 0.02
steps: 600
runs: 10
points: 2
metrics: [msd]
sweep:
  cooperation.local_steps: [1, 5, 25]
  method:
    FedAvg, all agents: {cooperation: FedAvg}
    FedAvg, a fifth: {cooperation: FedAvg, cooperation.participation: 0.2}
    SCAFFOLD, a fifth: {cooperation: SCAFFOLD, cooperation.participation: 0.2}
  data.heterogeneity: [0.1, 2]
plot: {x: cooperation.local_steps, log_x: true, theory: none}
