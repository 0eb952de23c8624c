// The lengths of a layer's output sequences, looked up from those of its input. A step handles one of BATCH.

KERNEL measure(IN(int) input_lengths, IN(int) table, OUT(int) output_lengths) {
  FOR_EACH(sample, BATCH) output_lengths[sample] = table[input_lengths[sample]];
}
