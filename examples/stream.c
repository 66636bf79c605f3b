/* Streams frames through an exported step, and prints the time that one takes.
 *
 *     unpadded export cell.step --name cell
 *     cc -O2 -I. examples/stream.c cell.o -lm -o stream && ./stream
 *
 * The step is that of docs/deployment.md: x has 16 floats, and the state and y have 64. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cell.h"

enum { INPUTS = 16, WIDTH = 64, FRAMES = 100000 };

int main(void) {
    float x[INPUTS], state[WIDTH] = {0}, y[WIDTH];
    void *workspace = malloc(cell_workspace_bytes(1, 1));
    if (!workspace) return EXIT_FAILURE;

    clock_t start = clock();
    for (int frame = 0; frame < FRAMES; frame++) {
        for (int at = 0; at < INPUTS; at++) x[at] = (float) ((frame + at) % 5 - 2);
        if (cell_step(1, x, state, y, workspace) != cell_OK) return EXIT_FAILURE;
    }
    double seconds = (double) (clock() - start) / CLOCKS_PER_SEC;
    printf("y[0] = %f, and a frame takes %.3f us\n", y[0], 1e6 * seconds / FRAMES);
    free(workspace);
    return EXIT_SUCCESS;
}
