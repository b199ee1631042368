"""The process that hosts the network servers: control socket, Modbus server, metrics and console."""
