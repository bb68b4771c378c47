# Five ways to set the step, on the distributed SVM, at equal samples.
model: LinearSVM
model.bias: false
data: SyntheticSigns
data.agents: 50
optimizer: MirrorDescent
optimizer.mirror: entropic
optimizer.domain: l1_ball
optimizer.radius: 5
cooperation: TokenWalk
cooperation.graph: double_ring
cooperation.walk: metropolis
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
      cooperation: MLMCWalk
      cooperation.levels: 12
plot: {x: samples, log_x: true}
