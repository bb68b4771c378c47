# Scores for eight items, from the rankings that respect six preferences.
model: Ranking
data: Preferences
data.pairs: [[1, 3], [2, 3], [2, 4], [3, 6], [5, 7], [4, 8]]
optimizer: MirrorDescent
optimizer.radius: 3
optimizer.schedule: inverse_sqrt
runs: 20
points: 1
metrics: [excess_risk]
sweep:
  optimizer.mixing_time: [known, 1]
  steps: [1e3, 1e4, 1e5, 1e6]
plot: {x: steps, slope: -0.5}
