version: 1
model: heat.model
accept: [sound]
good_loss: 0.05
