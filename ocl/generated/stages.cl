// Several small generated kernels as one, for a single work-item. Each is a function, and STATEMENTS call them in
// order.

KERNEL stages(PARAMETERS) {
  STATEMENTS
}
