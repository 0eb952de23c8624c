// Depooling by arbitrary offsets: INPUTS values go into OUTPUTS cells. A step handles one value or cell.
//
// `owners` holds for each cell the last input that names it, or -1. An integer maximum finds that input in
// whatever order the work-items run. Offsets are checked here too, so that no mistake can write out of bounds.

FUNCTION bool in_range(int offset) { return offset >= 0 && offset < OUTPUTS; }

KERNEL disown(OUT(int) owners) {
  FOR_EACH(cell, OUTPUTS) owners[cell] = -1;
}

KERNEL claim(IN(int) offsets, OUT(int) owners) {
  FOR_EACH(i, INPUTS) if (in_range(offsets[i])) atomic_max(owners + offsets[i], i);
}

KERNEL place(IN(float) input, IN(int) owners, OUT(float) output) {
  FOR_EACH(cell, OUTPUTS) output[cell] = owners[cell] < 0 ? 0.0f : input[owners[cell]];
}

// The backward pass. `owners` is null unless offsets can collide.
KERNEL take_back(IN(float) output_gradient, IN(int) offsets, IN(int) owners, OUT(float) input_gradient) {
  FOR_EACH(i, INPUTS) {
    const int cell = offsets[i];
    input_gradient[i] = in_range(cell) && (!CAN_COLLIDE || owners[cell] == i) ? output_gradient[cell] : 0.0f;
  }
}
