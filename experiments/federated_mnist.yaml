# Twenty agents with skewed digits. Give data.path: 784 pixels and then the label, on each line.
model: ConvNet
model.channels: [8, 32]
data: Table
data.scale: 255
data.test_fraction: 0.2
data.agents: 20
data.partition: dirichlet
data.alpha: 0.3
sampler.batch_size: 8
optimizer.lr: 0.1
steps: 160
points: 8
metrics: [test_accuracy, worst_test_accuracy]
sweep:
  cooperation: [FedAvg, FedAvgM]
