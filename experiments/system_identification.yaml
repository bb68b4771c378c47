# Every sample of one path, against restarting the system for each sample.
model: RobustRegression
model.bias: false
data: SystemIdentification
optimizer: MirrorDescent
optimizer.radius: 5
optimizer.schedule: inverse_sqrt
optimizer.mixing_time: known
runs: 20
points: 20
metrics: [excess_risk]
sweep:
  method:
    one path: {steps: 1e4}
    restart, 1 step: {data.restart: 1, steps: 1e4}
    restart, 10 steps: {data.restart: 10, steps: 1000}
    restart, 50 steps: {data.restart: 50, steps: 200}
    restart, 100 steps: {data.restart: 100, steps: 100}
plot: {x: samples}
