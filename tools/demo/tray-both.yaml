version: 1
model: viability.model
accept: [viable]
also: {model: heat.model, accept: [sound]}
good_loss: 0.15
