/* UCRL2-L and C-UCRL as one scalar C program with sparse rows: the speed to match.
 *
 *   sparse HORIZON RUNS [learn] < model
 *
 * The model is "S A W start gain", and then for each pair its class, its mean reward in [0, 1], and W
 * entries "successor probability" from the likeliest down. With one class for each pair this is UCRL2-L.
 * With `learn` it ignores those classes, and learns its own before each episode.
 * It prints the mean final regret, its standard error and the steps a second as JSON. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_PAIRS = 1024, MOST_SLOTS = 8 };
static const double DELTA = 0.05, ALPHA = 4;

typedef struct {
  uint32_t below[MOST_SLOTS]; /* a random word picks the first slot whose limit it does not exceed */
  int next[MOST_SLOTS], class;
  double reward;
  int seen[MOST_SLOTS], by_rank[MOST_SLOTS], left; /* used only when the classes are learned */
} Pair;
typedef struct { /* the optimistic row: its successors stay sorted by value from sweep to sweep */
  int size, next[MOST_SLOTS];
  double mass[MOST_SLOTS], moved, reward;
} Row;

static int states, actions, width, start, classes, learns;
static Pair pairs[MOST_PAIRS];
static Row rows[MOST_PAIRS];
static int counts[MOST_PAIRS][MOST_SLOTS]; /* by class and rank */
static int budgets[MOST_PAIRS], policy[MOST_PAIRS];
static double values[MOST_PAIRS], class_reward[MOST_PAIRS];

static inline uint32_t draw(uint64_t *seed) { /* the high half of a linear congruential generator */
  return (*seed = *seed * 6364136223846793005u + 1442695040888963407u) >> 32;
}

static inline int below(uint64_t limit, uint64_t *seed) { return limit * draw(seed) >> 32; }

static double log_subsets(void) { return states * log(2) + log1p(-pow(2, 1 - states)); }

#include "learned_classes.h"

static void build_rows(uint64_t *seed) {
  static double moved[MOST_PAIRS], bonus[MOST_PAIRS], share[MOST_PAIRS];
  double risk = log(classes / DELTA), subsets = log_subsets();
  for (int c = 0; c < classes; c++) {
    int n = 0;
    for (int slot = 0; slot < width; slot++) n += counts[c][slot];
    budgets[c] = n ? n : 1;
    share[c] = 1.0 / budgets[c];
    double level = log(n + 1) / 2 + risk, scale = (1 + share[c]) * share[c] / 2;
    moved[c] = n ? fmin(1, sqrt(scale * (level + subsets))) : 1;
    bonus[c] = n ? fmin(1, class_reward[c] + sqrt(scale * level)) : 1;
  }
  for (int k = 0; k < states * actions; k++) {
    Row *row = rows + k;
    int c = pairs[k].class;
    row->size = 0, row->moved = moved[c], row->reward = bonus[c];
    for (int slot = 0; slot < width && row->moved < 1; slot++)
      if (counts[c][slot]) {
        row->next[row->size] = learns ? state_of_rank(pairs + k, row, slot, seed) : pairs[k].next[slot];
        row->mass[row->size++] = counts[c][slot] * share[c];
      }
  }
}

static double backup(Row *row, double best) {
  for (int j = 1; j < row->size; j++)
    for (int i = j; i && values[row->next[i]] > values[row->next[i - 1]]; i--) {
      int state = row->next[i];
      double mass = row->mass[i];
      row->next[i] = row->next[i - 1], row->mass[i] = row->mass[i - 1];
      row->next[i - 1] = state, row->mass[i - 1] = mass;
    }
  double total = row->reward + row->moved * best, left = 1 - row->moved;
  for (int j = 0; j < row->size; j++) {
    double kept = row->mass[j] < left ? row->mass[j] : left;
    total += kept * values[row->next[j]], left -= kept;
  }
  return total;
}

static void plan(double tolerance, uint64_t *seed) { /* extended value iteration; the best value is 0 */
  static double q[MOST_PAIRS], updated[MOST_PAIRS];
  for (int sweep = 0, settled = 0; !settled && sweep < 10000; sweep++) {
    double low = INFINITY, high = -INFINITY, top = -INFINITY;
    for (int s = 0; s < states; s++) {
      double best = -INFINITY;
      for (int k = s * actions; k < (s + 1) * actions; k++)
        if ((q[k] = backup(rows + k, 0)) > best) best = q[k];
      double change = (updated[s] = best) - values[s];
      low = change < low ? change : low, high = change > high ? change : high;
      top = best > top ? best : top;
    }
    for (int s = 0; s < states; s++) values[s] = updated[s] - top;
    settled = high - low < tolerance;
  }
  for (int s = 0; s < states; s++)
    for (uint64_t k = s * actions, ties = 0; k < (uint64_t)(s + 1) * actions; k++)
      if (q[k] > updated[s] - 1e-9 && (++ties * draw(seed)) >> 32 == 0) policy[s] = k;
}

static double total_reward(long horizon, uint64_t seed) {
  memset(counts, 0, classes * sizeof *counts), memset(values, 0, states * sizeof *values);
  int state = start;
  for (long time = 0; time < horizon;) {
    build_rows(&seed), plan(1 / sqrt(time + 1), &seed);
    uint64_t own = seed; /* a copy that can stay in a register */
    for (Pair *pair; time < horizon && budgets[(pair = pairs + policy[state])->class]-- > 0; time++) {
      int slot = 0;
      for (uint32_t word = draw(&own); word > pair->below[slot];) slot++;
      counts[pair->class][slot]++, state = pair->next[slot];
    }
    seed = own;
  }
  double total = 0;
  for (int c = 0; c < classes; c++)
    for (int slot = 0; slot < width; slot++) total += counts[c][slot] * class_reward[c];
  return total;
}

static double total_reward_learning(long horizon, uint64_t seed) {
  memset(values, 0, states * sizeof *values);
  for (int k = 0; k < states * actions; k++) memset(pairs[k].seen, 0, sizeof pairs[k].seen);
  int state = start;
  for (long time = 0; time < horizon;) {
    learn_classes(&seed), build_rows(&seed), plan(1 / sqrt(time + 1), &seed);
    uint64_t own = seed;
    for (Pair *pair; time < horizon && budgets[(pair = pairs + policy[state])->class]-- > 0 && pair->left-- > 0; time++) {
      int slot = 0;
      for (uint32_t word = draw(&own); word > pair->below[slot];) slot++;
      pair->seen[slot]++, state = pair->next[slot];
    }
    seed = own;
  }
  double total = 0;
  for (Pair *pair = pairs; pair < pairs + states * actions; pair++)
    for (int slot = 0; slot < width; slot++) total += pair->seen[slot] * pair->reward;
  return total;
}

int main(int argc, char **argv) {
  double gain;
  learns = argc == 4 && !strcmp(argv[3], "learn");
  int ok = argc == 3 + learns && scanf("%d %d %d %d %lf", &states, &actions, &width, &start, &gain) == 5 &&
           states * actions <= MOST_PAIRS && width <= MOST_SLOTS;
  for (Pair *pair = pairs; ok && pair < pairs + states * actions; pair++) {
    double sum = 0, chance;
    ok = scanf("%d %lf", &pair->class, &pair->reward) == 2 && (unsigned)pair->class < MOST_PAIRS;
    for (int slot = 0; ok && slot < width; slot++) {
      ok = scanf("%d %lf", pair->next + slot, &chance) == 2;
      pair->below[slot] = (sum += chance) > 1 - 1e-6 ? UINT32_MAX : sum * UINT32_MAX;
    }
    if (ok) class_reward[pair->class] = pair->reward;
    if (pair->class >= classes) classes = pair->class + 1;
  }
  if (!ok) return fprintf(stderr, "bad arguments or model: see the head of sparse.c\n"), 2;

  long horizon = atol(argv[1]), runs = atol(argv[2]);
  double sum = 0, squares = 0;
  clock_t began = clock();
  for (long run = 1; run <= runs; run++) {
    double regret = gain * horizon - (learns ? total_reward_learning : total_reward)(horizon, run * 0x9E3779B97F4A7C15u);
    sum += regret, squares += regret * regret;
  }
  double seconds = (double)(clock() - began) / CLOCKS_PER_SEC, mean = sum / runs;
  printf("{\"regret\": %.1f, \"se\": %.1f, \"steps_per_s\": %.4g}\n", mean,
         sqrt(fmax(squares / runs - mean * mean, 0) / fmax(runs - 1, 1)), horizon * runs / seconds);
}
