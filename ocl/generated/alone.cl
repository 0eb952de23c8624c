// For the stages of a launch with one work-item, which then needn't work out its share of each loop.

#undef GLOBAL_ID
#undef FOR_EACH
#define GLOBAL_ID 0
#define FOR_EACH(i, count) for (int i = 0; i < (count); i++)
