// Each channel of (ROWS, CHANNELS) times its gain.

KERNEL apply(IN(float) values, IN(float) gains, OUT(float) result) {
  FOR_EACH(i, ROWS * CHANNELS) result[i] = values[i] * gains[i % CHANNELS];
}

KERNEL gather(IN(float) input, IN(float) output_gradient, OUT(float) gradient) {
  FOR_EACH(channel, CHANNELS) {
    float sum = 0.0f;
    for (int i = channel; i < ROWS * CHANNELS; i += CHANNELS) sum += input[i] * output_gradient[i];
    gradient[channel] = sum;
  }
}
