# The price of privacy, for each sample and for each of 500 agents.
model: LogisticRegression
model.l2: 0.01
data: SyntheticClasses
data.agents: 500
data.rows: 40
optimizer.lr: 0.2
sampler.batch_size: 4
cooperation: Federated
cooperation.selection: bernoulli
cooperation.participation: 0.1
steps: 200
runs: 20
points: 2
metrics: [excess_risk]
sweep:
  privacy:
    each sample, from the server: {privacy: PerSample}
    each agent, from the public: {privacy: PerAgent, privacy.clip: 0.2}
  privacy.noise: [0.7, 1.5, 4, 12]
plot: {x: epsilon, log_x: true}
