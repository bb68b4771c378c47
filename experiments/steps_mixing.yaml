# Five ways to set the step, after 100,000 samples of a stream that mixes in 1 to 1,000.
model: LinearSVM
data: BreastCancer
sampler: Bernoulli  # With p = 1 it passes its source through, so that all methods name the stream alike.
sampler.p: 1
sampler.source: Sticky
optimizer: MirrorDescent
optimizer.radius: 3
steps: 1e5
runs: 20
points: 1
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
  sampler.source.mixing_time: [1, 10, 100, 1000]
plot: {x: sampler.source.mixing_time, slope: 0.5, theory: none}
