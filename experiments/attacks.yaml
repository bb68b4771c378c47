# Four of twenty agents lie.
model: LogisticRegression
model.l2: 0.01
data: BreastCancer
data.agents: 20
sampler.batch_size: 4
optimizer.lr: 0.02
cooperation: Federated
steps: 1500
runs: 4
points: 30
metrics: [excess_risk]
sweep:
  rule:
    mean: {}
    median: {fusion: Median}
    trimmed mean: {fusion: TrimmedMean, fusion.faulty: 4}
    geometric median: {fusion: GeometricMedian}
    Krum: {fusion: Krum, fusion.faulty: 4}
  liars:
    no attack: {}
    sign flip: {attack: SignFlip, attack.agents: 4, attack.scale: 4}
    a little is enough: {attack: ALIE, attack.agents: 4, attack.scale: 1.5}
plot: {theory: none}
