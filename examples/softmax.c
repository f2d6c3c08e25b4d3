// Calls an exported program. docs/export.md builds it.
#include <stdio.h>

#include "softmax.h"

enum { ROWS = 64, COLUMNS = 1000 };
static float x[ROWS][COLUMNS], y[ROWS][COLUMNS];

int main(void) {
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) x[row][column] = row + column / 100.0f;
    if (softmax_run(&x[0][0], &y[0][0], ROWS) != SOFTMAX_OK) return 1;
    printf("the largest share is %.7f\n", y[ROWS - 1][COLUMNS - 1]);
    return 0;
}
