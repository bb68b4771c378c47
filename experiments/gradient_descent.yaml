# Exact gradients on a real logistic problem, against the predicted path and the guaranteed rate.
model: LogisticRegression
model.l2: 0.1
data: BreastCancer
sampler: FullBatch
steps: 400
sweep:
  optimizer.lr: [0.05, 0.2, 0.55]
plot: {metrics: [msd]}
