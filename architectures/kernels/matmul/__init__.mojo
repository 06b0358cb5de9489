"""Matrix multiplication, with the norm before it and the bias, activation and residual after it fused in."""
