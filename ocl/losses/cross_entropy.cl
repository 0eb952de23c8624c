// Softmax, cross-entropy and their joint gradient. `input` is (batch, PLACES, CLASSES), and `target` holds a label
// for each place: a sample, a step or a pixel. With RAGGED, a row's places end at lengths[row].
//
// The work-items of a row's group take a place each if ONE_ITEM_A_PLACE, and otherwise share its classes.

#include "losses/tally.cl"

#define LABELLING IN(TARGET_TYPE) target, IN(int) live, IN(int) lengths, IN(float) class_weights
#define IS_ASKED(place, given) (GROUP_ID < live[0] && (!RAGGED || place < lengths[GROUP_ID]) && !IGNORED(given))
#define IS_CLASS(given) (given >= 0 && given < CLASSES && given == (int)given)
#define WEIGHT(label) (WEIGHTED ? class_weights[label] : 1.0f)

#if ONE_ITEM_A_PLACE
#define FOR_PLACES(place) IN_TEAM(place, PLACES)
#define FOR_CLASSES(at) for (int at = 0; at < CLASSES; at += WIDTH)
#define class_sum(value) sum_of_lanes(value)
#define class_max(value) max_of_lanes(value)
#define place_sum(value) group_sum(value, shared)
#else
#define FOR_PLACES(place) for (int place = 0; place < PLACES; place++)
#define FOR_CLASSES(at) FOR_VECTORS(at, CLASSES)
#define class_sum(value) row_sum(value, shared)
#define class_max(value) row_max(value, shared)
#define place_sum(value) (value)
#endif

// The weight of each row's labels.
KERNEL weigh(LABELLING, OUT(float) row_weights) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  float sum = 0.0f;
  IN_TEAM(place, PLACES) {
    const TARGET_TYPE given = target[GROUP_ID * PLACES + place];
    if (IS_ASKED(place, given) && IS_CLASS(given)) sum += WEIGHT((int)given);
  }
  sum = group_sum(sum, shared);
  if (LOCAL_ID == 0) row_weights[GROUP_ID] = sum;
}

KERNEL cross_entropy(LABELLING, IN(float) row_weights, IN(float) input, LOSS_RESULTS) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  float in_batch = UNEVEN ? 0.0f : (float)live[0] * PLACES;
  if (UNEVEN) for (int row = 0; row < live[0]; row++) in_batch += row_weights[row];
  const float share = in_batch > 0.0f ? 1.0f / in_batch : 0.0f;
  Tally tally = {0.0f, 0.0f, 0.0f, 0.0f, 0.0f};
  FOR_PLACES(place) {
    const int start = (GROUP_ID * PLACES + place) * CLASSES;
    const TARGET_TYPE given = target[GROUP_ID * PLACES + place];
    const bool asked = IS_ASKED(place, given), scored = asked && IS_CLASS(given);
    const int label = scored ? (int)given : 0;
#define SCORES(at) up_to_end(load_row(input + start, at, CLASSES), at, CLASSES, -INFINITY)
#define SPREAD(at) (SMOOTHING / CLASSES * (WEIGHTED ? load_row(class_weights, at, CLASSES) : (vec)(1.0f)))

    vec tops = -INFINITY, powers = 0.0f, earlier_tops = 0.0f, spread_gaps = 0.0f;
    FOR_CLASSES(at) tops = fmax(tops, SCORES(at));
    const float top = class_max(tops);
    FOR_CLASSES(at) {
      const vec gaps = up_to_end(top - SCORES(at), at, CLASSES, 0.0f), power = exp(-gaps);
      powers += up_to_end(power, at, CLASSES, 0.0f);
      earlier_tops += at + LANE_NUMBERS < label && gaps == 0.0f ? (vec)(1.0f) : (vec)(0.0f);
      if (SMOOTHING > 0.0f) spread_gaps += SPREAD(at) * gaps;
      store_row(gradient + start, at, CLASSES, power);
    }
    const float sum = class_sum(powers), ties = class_sum(earlier_tops);
    const float smoothed = SMOOTHING > 0.0f ? class_sum(spread_gaps) : 0.0f;
    const float own = (1.0f - SMOOTHING) * WEIGHT(label), wanted = own + SMOOTHING / CLASSES * TOTAL_CLASS_WEIGHT;
    FOR_CLASSES(at) {
      const vec hot = at + LANE_NUMBERS == label ? (vec)(own) : (vec)(0.0f);
      const vec slope = load_row(gradient + start, at, CLASSES) * (wanted / sum) - hot - SPREAD(at);
      store_row(gradient + start, at, CLASSES, scored ? slope * share : (vec)(0.0f));
    }
    if (scored) {
      // Subtracting first keeps the logarithm from vanishing beside large scores.
      const float gap = top - input[start + label];
      tally.loss += wanted * log(sum) + own * gap + smoothed;
      tally.weight += WEIGHT(label);
      tally.right += gap == 0.0f && ties == 0.0f ? 1.0f : 0.0f;
      tally.scored += 1.0f;
    } else if (asked) {
      tally.bad += 1.0f;
    }
  }
  tally.loss = place_sum(tally.loss), tally.weight = place_sum(tally.weight), tally.right = place_sum(tally.right);
  tally.scored = place_sum(tally.scored), tally.bad = place_sum(tally.bad);
  record(totals, tallies, tally);
}
