"""The parts of trade.py: its workloads, its protocol, its record of runs and its summary."""
