/* ApproxEquivalence with its default options, for sparse.c. */
typedef struct {
  float n, size, radius, reward_radius, reward, profile[MOST_SLOTS];
  int first, last; /* of a linked list of members */
} Ball;
static Ball singles[MOST_PAIRS], clusters[MOST_PAIRS], queue[MOST_PAIRS];
static int next_member[MOST_PAIRS];
static float cluster_risk, cluster_subsets;

static void set_radii(Ball *ball) {
  float level = logf(ball->n + 1) / 2 + cluster_risk, scale = (ball->n + 1) / (ball->n * ball->n);
  ball->radius = sqrtf(2 * scale * (level + cluster_subsets));
  ball->reward_radius = sqrtf(scale * level / 2);
}

/* The optimistic distance. With a `share` of 0, the second ball counts as its centre alone. */
static inline float distance(const Ball *u, const Ball *v, float share) {
  float apart = -u->radius - share * v->radius;
  for (int slot = 0; slot < width; slot++) apart += fabsf(u->profile[slot] - v->profile[slot]);
  float rewards = fabsf(u->reward - v->reward) - u->reward_radius - share * v->reward_radius;
  return apart > rewards ? apart : rewards;
}

/* Remark 9 for the members of u. Two balls that both hold the merged centre need no comparison. */
static int has_outlier(const Ball *u, const Ball *v, const Ball *merged) {
  for (int k = u->first; k >= 0; k = next_member[k]) {
    if (distance(singles + k, merged, 0) <= 0) continue;
    if (distance(singles + k, merged, 1) > 0) return 1;
    for (int other = v->first; other >= 0; other = next_member[other])
      if (distance(singles + k, singles + other, 1) > 0) return 1;
  }
  return 0;
}

static int try_merge(const Ball *u, const Ball *v, Ball *merged) {
  float n = u->n + v->n, weight = v->n / n;
  *merged = *u, merged->n = n, merged->size += v->size, merged->last = v->last;
  merged->reward += weight * (v->reward - u->reward);
  for (int slot = 0; slot < width; slot++) merged->profile[slot] += weight * (v->profile[slot] - u->profile[slot]);
  set_radii(merged);
  if (has_outlier(u, v, merged) || has_outlier(v, u, merged)) return 0;
  next_member[u->last] = v->first;
  return 1;
}

static void merge_sort(uint64_t *keys, uint64_t *spare, int count) { /* largest first */
  if (count < 2) return;
  int half = count / 2, left = 0, right = half;
  merge_sort(keys, spare, half), merge_sort(keys + half, spare, count - half);
  memcpy(spare, keys, half * sizeof *keys);
  for (int out = 0; left < half; out++) keys[out] = right < count && keys[right] > spare[left] ? keys[right++] : spare[left++];
}

static int merge_round(int live, uint64_t *seed) { /* returns the number of clusters that are left */
  static uint64_t keys[MOST_PAIRS], spare[MOST_PAIRS];
  static float profile[MOST_SLOTS][MOST_PAIRS], radius[MOST_PAIRS], reward[MOST_PAIRS], reward_radius[MOST_PAIRS];
  static float load[MOST_PAIRS], apart[MOST_PAIRS]; /* a load of 0 marks a cluster that is taken */
  static int32_t nearness[MOST_PAIRS];
  for (int u = 0; u < live; u++) keys[u] = (uint64_t)clusters[u].n << 32 | draw(seed) >> 16 << 16 | u;
  merge_sort(keys, spare, live);
  for (int u = 0; u < live; u++) {
    Ball *ball = memcpy(queue + u, clusters + (uint16_t)keys[u], sizeof(Ball));
    radius[u] = ball->radius, reward[u] = ball->reward, reward_radius[u] = ball->reward_radius;
    load[u] = ball->n / ball->size;
    for (int slot = 0; slot < width; slot++) profile[slot][u] = ball->profile[slot];
  }
  int left = 0;
  for (int u = 0; u < live; u++) {
    if (!load[u]) continue;
    const Ball own = queue[u];
    float least = load[u] / ALPHA, most = load[u] * ALPHA;
    for (int v = u + 1; v < live; v++) apart[v] = fabsf(own.profile[0] - profile[0][v]) - own.radius - radius[v];
    for (int slot = 1; slot < width; slot++)
      for (int v = u + 1; v < live; v++) apart[v] += fabsf(own.profile[slot] - profile[slot][v]);
    for (int v = u + 1; v < live; v++) { /* nearness in fixed point, with the index in its low bits */
      float rewards = fabsf(own.reward - reward[v]) - own.reward_radius - reward_radius[v];
      float worst = apart[v] > rewards ? apart[v] : rewards;
      int32_t code = (int32_t)(-worst * 0x1p16f) * MOST_PAIRS + (MOST_PAIRS - v);
      nearness[v] = code & -((worst <= 0) & (load[v] >= least) & (load[v] <= most));
    }
    for (;;) {
      int32_t best = 0;
      for (int v = u + 1; v < live; v++) best = nearness[v] > best ? nearness[v] : best;
      int v = MOST_PAIRS - best % MOST_PAIRS;
      if (!best) clusters[left] = own;
      else if (try_merge(&own, queue + v, clusters + left)) load[v] = 0;
      else { nearness[v] = 0; continue; }
      break;
    }
    left++;
  }
  return left;
}

/* Label the pairs, order each one's slots by its own counts, and pool those counts by class and rank. */
static void learn_classes(uint64_t *seed) {
  int live = 0;
  cluster_risk = logf(3 * states * actions / DELTA), cluster_subsets = log_subsets();
  for (int k = 0; k < states * actions; k++) {
    Pair *pair = pairs + k;
    int *order = pair->by_rank, n = 0;
    for (int slot = 0; slot < width; slot++) { /* an insertion sort, with ties at random */
      int place = slot, count = pair->seen[slot], ties = 0;
      for (n += count; place && pair->seen[order[place - 1]] < count; place--) order[place] = order[place - 1];
      while (ties < place && pair->seen[order[place - 1 - ties]] == count) ties++;
      for (int moves = ties ? below(ties + 1, seed) : 0; moves--; place--) order[place] = order[place - 1];
      order[place] = slot;
    }
    pair->left = n ? n : 1, pair->class = -1;
    if (!n) continue;
    singles[k] = (Ball){.n = n, .size = 1, .reward = pair->reward, .first = k, .last = k};
    for (int rank = 0; rank < width; rank++) singles[k].profile[rank] = pair->seen[order[rank]] / (float)n;
    set_radii(singles + k), next_member[k] = -1, clusters[live++] = singles[k];
  }
  for (int before = -1; live != before;) live = merge_round(before = live, seed);
  for (int c = 0; c < live; c++)
    for (int k = clusters[c].first; k >= 0; k = next_member[k]) pairs[k].class = c;
  classes = live;
  for (int k = 0; k < states * actions; k++)
    if (pairs[k].class < 0) pairs[k].class = classes++;
  memset(counts, 0, classes * sizeof *counts);
  for (int c = 0; c < live; c++) class_reward[c] = clusters[c].reward;
  for (Pair *pair = pairs; pair < pairs + states * actions; pair++)
    for (int rank = 0; rank < width; rank++) counts[pair->class][rank] += pair->seen[pair->by_rank[rank]];
}

/* The state of a rank. One that the pair has not seen is any state that its row does not yet list. */
static int state_of_rank(const Pair *pair, const Row *row, int rank, uint64_t *seed) {
  if (pair->seen[pair->by_rank[rank]]) return pair->next[pair->by_rank[rank]];
  for (;;) {
    int state = below(states, seed), listed = 0;
    for (int j = 0; j < row->size; j++) listed |= row->next[j] == state;
    if (!listed) return state;
  }
}
