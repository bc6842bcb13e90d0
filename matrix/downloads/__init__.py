"""What an environment needs beside its wheels. Each file is pinned by hash, and cached."""
