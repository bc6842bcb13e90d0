"""What every layer uses: reproducible inputs, and poisoned memory."""
