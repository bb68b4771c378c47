# What each bit buys, on twenty agents with sorted labels.
model: LogisticRegression
model.l2: 0.01
data: BreastCancer
data.agents: 20
data.partition: sorted
sampler: FullBatch
optimizer.lr: 0.2
cooperation: Federated
steps: 4000
points: 400
metrics: [excess_risk]
sweep:
  sending:
    whole: {}
    top 3 alone: {compression: TopK, compression.k: 3, compression.feedback: none}
    top 3 with error feedback: {compression: TopK, compression.k: 3}
    top 3 with EF21: {compression: TopK, compression.k: 3, compression.feedback: ef21}
    random 3 with error feedback: {compression: RandK, compression.k: 3}
    QSGD with EF21: {compression: QSGD, compression.levels: 3, compression.feedback: ef21}
plot: {x: bits, log_x: true, theory: none}
