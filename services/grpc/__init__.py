"""What the gRPC services share."""
