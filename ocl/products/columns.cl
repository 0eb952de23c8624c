// Sums down the columns of a matrix. A work-group covers ACROSS neighbouring vectors, with a TEAM of work-items
// sharing the rows of each. In CPU shapes both are 1.

#include "vectors.cl"

#define ACROSS (GROUP_SIZE / TEAM)
#define MEMBER (LOCAL_ID / ACROSS)

// Adds the team's sums in a fixed tree. Member 0 gets the total.
FUNCTION vec team_total(vec sum, LOCAL vec* sums) {
#if TEAM > 1
  sums[LOCAL_ID] = sum;
  for (int distance = GROUP_SIZE / 2; distance >= ACROSS; distance /= 2) {
    BARRIER();
    if (LOCAL_ID < distance) sums[LOCAL_ID] = sum = sum + sums[LOCAL_ID + distance];
  }
#endif
  return sum;
}
