# Five ways to set the step, on robust system identification, at equal samples.
model: RobustRegression
model.bias: false
data: SystemIdentification
optimizer: MirrorDescent
optimizer.radius: 5
steps: 1e5
runs: 10
points: 20
metrics: [excess_risk]
sweep:
  method:
    knows τ: {optimizer.schedule: inverse_sqrt, optimizer.mixing_time: known}
    ignores τ: {optimizer.schedule: inverse_sqrt}
    online estimate: {optimizer.schedule: inverse_sqrt, optimizer.mixing_time: online}
    AdaGrad: {optimizer.schedule: adagrad}
    MLMC:  # A step takes 12 samples on average.
      optimizer.schedule: adagrad
      steps: 8333
      sampler: MLMC
      sampler.levels: 12
plot: {x: samples, log_x: true}
