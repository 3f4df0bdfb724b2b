/* RMS norm and RoPE of one attention head. */
#pragma once

#include <math.h>

#include "pool.h"

/* Cosines and sines at one position, kept from head to head. */
typedef struct {
    const HeadArgs *head;
    int position;
    float cos[MAX_HEAD_SIZE / 2], sin[MAX_HEAD_SIZE / 2];
} Turns;

static inline void prepare_head(const HeadArgs *h, Turns *turns, int position, const float *x, int size, float *out) {
    float factor = h->norm ? inverse_rms(x, size, h->epsilon) : 1;
    if (h->temperature != 0) factor *= 1 + h->temperature * logf(1 + position / h->temperature_length);
    for (int i = 0; i < size; i++) out[i] = h->norm ? x[i] * factor * h->norm[i] : x[i] * factor;
    if (turns->head != h || turns->position != position) {
        turns->head = h;
        turns->position = position;
        for (int i = 0; i < h->pairs; i++) {
            /* Reduced in double: in float the angle would be off by 0.002 at position 32,768. */
            double laps = position * (double)h->frequencies[i] / (2 * M_PI);
            float angle = (laps - rint(laps)) * (2 * M_PI);
            turns->cos[i] = cosf(angle) * h->magnitude;
            turns->sin[i] = sinf(angle) * h->magnitude;
        }
    }
    for (int i = 0; i < h->pairs; i++) {
        float *first = out + h->first + (h->adjacent ? 2 * i : i), *second = first + (h->adjacent ? 1 : h->pairs);
        float a = *first, b = *second;
        *first = a * turns->cos[i] - b * turns->sin[i];
        *second = a * turns->sin[i] + b * turns->cos[i];
    }
}

/* This worker's share of [tokens][heads][size]. Neighbouring heads have the same position, and so the same turns. */
static inline void prepare_heads(Worker *w, const HeadArgs *h, const float *x, int tokens, int heads, int size, float *out) {
    Turns turns = {0};
    FOR_SHARE(i, w, tokens * heads) prepare_head(h, &turns, w->position + i / heads, x + (size_t)i * size, size, out + (size_t)i * size);
}
