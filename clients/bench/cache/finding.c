#include "clients/bench/cache/finding.h"

#include "protocol/base/clock.h"

#include <assert.h>
#include <stdlib.h>

void samples_start(struct samples *samples)
{
    samples->started_ns = clock_now_ns();
}

void samples_stop(struct samples *samples)
{
    assert(samples->count < SAMPLES_MOST);
    samples->us[samples->count++] = (double)(clock_now_ns() - samples->started_ns) / 1e3;
}

static int by_value(const void *left, const void *right)
{
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

double samples_median_us(struct samples *samples)
{
    qsort(samples->us, (size_t)samples->count, sizeof *samples->us, by_value);
    return samples->us[samples->count / 2];
}

void findings_add(struct findings *findings, struct finding finding)
{
    const double ratio = finding.reference > 0 ? finding.measured / finding.reference : 0;
    const bool met =
        ratio > 0 && (finding.at_least ? ratio >= finding.goal : ratio <= finding.goal);
    if (findings->print && json_array_size(findings->list) == 0)
        printf("\n%-34s %10s %-5s %10s  %-26s %6s  %s\n", "", "measured", "", "against", "",
               "ratio", "goal");
    if (findings->print) {
        printf("%-34s %10.2f %-5s %10.2f  %-26s %6.2f  %s %g, %s\n", finding.name, finding.measured,
               finding.unit, finding.reference, finding.reference_name, ratio,
               finding.at_least ? ">=" : "<=", finding.goal, met ? "met" : "MISSED");
        fflush(stdout);
    }
    json_array_append_new(findings->list,
                          json_pack("{ss ss sf ss sf sf sf sb}", "name", finding.name, "unit",
                                    finding.unit, "measured", finding.measured, "reference_name",
                                    finding.reference_name, "reference", finding.reference, "ratio",
                                    ratio, finding.at_least ? "at_least" : "at_most", finding.goal,
                                    "met", met));
}
