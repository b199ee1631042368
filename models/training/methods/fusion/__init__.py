"""The fusion method, which trains heat-damage models on ultrasound and infrared features."""
