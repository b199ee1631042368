version: 1
model: wheat.model
accept: [wheat]
good_loss: 0.01
