"""DFT and STFT, as a fast Fourier transform of any length."""
