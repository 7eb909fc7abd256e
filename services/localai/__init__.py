"""Everything that knows LocalAI. Its `Backend` gRPC contract and a client are at this level.

service/       answers LocalAI's calls
handover/      passes a model that Enginebay does not serve to a stock backend
config/        reads a model's YAML and `ModelOptions`
registration/  adds Enginebay to LocalAI's backends folder, and takes it out again
"""
