version: 1
model: viability.model
accept: [viable]
good_loss: 0.1
