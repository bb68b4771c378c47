# Exact gradients on a ring of twelve agents, whose classes lie in different places. Names end in the lr.
model: LogisticRegression
model.l2: 0.1
data: SyntheticClasses
data.features: 5
data.agents: 12
data.rows: 20
data.heterogeneity: 1
sampler: FullBatch
steps: 200
metrics: [msd]
sweep:
  method:
    DGD 0.5: {cooperation: DGD, optimizer.lr: 0.5}
    Diffusion 0.5: {cooperation: Diffusion, optimizer.lr: 0.5}
    Diffusion 0.15: {cooperation: Diffusion, optimizer.lr: 0.15}
    DIGing 0.15: {cooperation: DIGing, optimizer.lr: 0.15}
    NEXT 0.5: {cooperation: NEXT, optimizer.lr: 0.5}
    ExactDiffusion 0.5: {cooperation: ExactDiffusion, optimizer.lr: 0.5}
plot: {theory: none}
