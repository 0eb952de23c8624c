// Runs kernels for emulated.py, through the real thread pool. It is preloaded into a program, and never returns.
// The memory is a file that both processes map. Each request is a line, and each reply a number.

void* dlopen(const char* path, int flags);
void* dlsym(void* library, const char* name);
void* mmap(void* at, unsigned long size, int protection, int flags, int file, long offset);
char* dlerror(void);
int open(const char* path, int flags, ...);
int scanf(const char* format, ...);
int snprintf(char* text, unsigned long size, const char* format, ...);
int dprintf(int file, const char* format, ...);
int pthread_create(unsigned long* thread, void* attributes, void* (*run)(void*), void* argument);
int usleep(unsigned microseconds);
void _exit(int status);

enum { NOW_AND_GLOBAL = 0x102, NOW = 2, READ_AND_WRITE = 3, SHARED = 1, OPEN_FOR_BOTH = 2 };

static void* pool;

static void* work(void* thread) {
  for (;; usleep(1000)) ((int (*)(int))dlsym(pool, "serve"))((int)(long)thread);
}

__attribute__((constructor)) static void answer_requests(void) {
  char request, path[4096];
  unsigned long number, thread;
  dlopen("libm.so.6", NOW_AND_GLOBAL);
  while (scanf(" %c %lu %4095[^\n]", &request, &number, path) == 3) {
    void* reply = (void*)1;
    if (request == 'm') {
      reply = mmap(0, number, READ_AND_WRITE, SHARED, open(path, OPEN_FOR_BOTH), 0);
    } else if (request == 'p') {
      reply = pool = dlopen(path, NOW_AND_GLOBAL);
      while (pool && --number) pthread_create(&thread, 0, work, (void*)number);
    } else if (request == 'k') {
      char symbol[32];
      snprintf(symbol, sizeof symbol, "veles_entry_%lu", number);
      reply = (reply = dlopen(path, NOW)) ? dlsym(reply, symbol) : 0;
    } else {
      ((void (*)(void*, int, int))dlsym(pool, "push"))((void*)number, 1, 1);
      while (((int (*)(int))dlsym(pool, "help"))(0)) {}
    }
    dprintf(1, "%lu %s\n", (unsigned long)reply, reply ? "" : dlerror());
  }
  _exit(0);
}
