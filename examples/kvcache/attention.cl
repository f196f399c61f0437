// A block has TOKENS tokens, and each token a key and a value of SIZE floats. cache.go has the same in Go.
#define TOKENS 16
#define SIZE 64

// token returns the key of the ith token in a table of blocks.
FUNCTION GLOBAL float *token(GLOBAL char *cache, GLOBAL const int *slots, INT64 stride, int i) {
	return (GLOBAL float *)(cache + slots[i / TOKENS] * stride) + i % TOKENS * 2 * SIZE;
}

// append stores a key and a value that depend on x, and on a word. A real model would project x.
KERNEL append(GLOBAL char *cache, GLOBAL const int *slots, INT64 stride, GLOBAL const float *x, int at, int word) {
	GLOBAL float *key = token(cache, slots, stride, at);
	key[X] = x[X] + (word + X) % 5 - 2;
	key[SIZE + X] = (word * X) % 7 - 3 - x[X];
}

// attend sets y to the attention of x over n tokens.
KERNEL attend(GLOBAL char *cache, GLOBAL const int *slots, INT64 stride, GLOBAL const float *x, GLOBAL float *y, int n) {
	float sum = 0, weights = 0;
	for (int i = 0; i < n; i++) {
		GLOBAL const float *key = token(cache, slots, stride, i);
		float score = 0;
		for (int k = 0; k < SIZE; k++) score += x[k] * key[k];
		float weight = exp(score / SIZE);
		sum += weight * key[SIZE + X], weights += weight;
	}
	y[X] = sum / weights;
}
